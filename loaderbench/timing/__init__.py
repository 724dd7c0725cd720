"""Time any dataloader and say where the time goes. Nothing here knows a particular library."""
