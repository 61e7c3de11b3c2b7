"""What all back ends share: their interface, commands, memory allocation and the disk cache."""
