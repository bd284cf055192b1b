"""One run on many machines: Ray workers that collect, and torchrun ranks that learn."""
