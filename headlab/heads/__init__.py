"""The built-in heads. A head called `some-name` is found in some_name.py, or else in some.py."""
