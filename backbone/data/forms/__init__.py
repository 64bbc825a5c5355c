"""One reader for each form in which labelled images are kept."""
