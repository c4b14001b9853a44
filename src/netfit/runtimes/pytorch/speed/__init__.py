"""The settings that people turn on for speed, and that change memory too: channels-last, cuDNN's search, compiling."""
