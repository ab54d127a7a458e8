"""Typed sections of keys, YAML files of them, and the shipped ones."""
