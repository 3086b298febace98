"""Numbers from a labelled trace. Nothing here prints or draws."""
