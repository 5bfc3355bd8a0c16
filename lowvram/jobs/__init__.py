"""Answering a file of prompts, in one process or many."""
