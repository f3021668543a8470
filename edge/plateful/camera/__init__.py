"""`plateful watch`: a client that turns a camera's frames into events, and delivers them."""
