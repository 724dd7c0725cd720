"""What a results folder holds. Only `store.Store` reads and writes one."""
