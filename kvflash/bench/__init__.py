"""What `kvflash-bench` measures, and its baselines. May import anything but `cli`."""
