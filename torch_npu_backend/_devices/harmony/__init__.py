"""The `harmony` device: Kirin NPUs, through MindSpore Lite and the Neural Network Runtime."""
