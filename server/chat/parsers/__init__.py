"""Splits a reply as it arrives: one class for each form of tool call."""
