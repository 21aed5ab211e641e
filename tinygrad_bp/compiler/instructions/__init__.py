"""Single LLVM instructions, and the elementwise ops made of them. Nothing here knows of whole arrays."""
