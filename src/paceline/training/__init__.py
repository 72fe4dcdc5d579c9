"""Makes a DFlash2 draft for a model, and says why a draft is or is not helping."""
