"""Networks: building them, loading them from any source, and saving them whole."""
