"""The compiler proper: from a Graph to source code. It never imports torch, and is private."""
