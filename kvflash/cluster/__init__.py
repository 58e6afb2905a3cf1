"""A store on each node of a Ray cluster. Its public name is `kvflash.adapters.ray`."""
