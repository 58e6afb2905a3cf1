"""The log on each drive: its layout, writing, reclaiming and recovery. May import `io`."""
