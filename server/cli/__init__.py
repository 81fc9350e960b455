"""The commands of `corelm`, and their flags."""
