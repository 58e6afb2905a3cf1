"""kvflash inside other programs. May import anything but `cli`."""
