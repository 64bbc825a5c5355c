"""From labelled embeddings to a calibrated classifier and its folder. No backbone is needed."""
