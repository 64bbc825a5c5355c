"""report.html: one self-contained page, with its pictures as inline SVG."""
