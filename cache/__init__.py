"""The ground floor: the feature store, its provenance, feature import and episode draws."""
