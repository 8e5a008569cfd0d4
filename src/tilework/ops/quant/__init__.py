"""SmoothQuant: scale each channel, then round each row to eight bits."""
