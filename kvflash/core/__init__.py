"""Keys, sizes, errors, buffers and stats. Imports nothing else of kvflash but `_native`."""
