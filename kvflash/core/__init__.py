"""Keys, labels, units, errors, buffers and stats. Imports nothing of kvflash but `_native`."""
