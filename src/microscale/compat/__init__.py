"""Other projects' calls, translated to microscale's. They run on every backend."""
