"""Devices, their memory, the thread pool, the compiler and its cache."""
