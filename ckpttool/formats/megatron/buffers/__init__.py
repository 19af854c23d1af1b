"""Maps the distributed optimizer's flat buffers to the parameters in them."""
