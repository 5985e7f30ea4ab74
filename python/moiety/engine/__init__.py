"""The seam to the C++ engine: its options, its start, its requests, and the model files that it loads."""
