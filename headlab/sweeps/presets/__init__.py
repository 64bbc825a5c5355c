"""The papers' tables and figures, as TOML files for `--preset`."""
