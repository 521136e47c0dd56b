"""A Graph as a MindSpore Lite model, in the ops of HarmonyOS's Neural Network Runtime (NNRt)."""
