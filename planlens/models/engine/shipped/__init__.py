"""The code that runs beside the model. Its source is sent to the NDIF server."""
