"""From messages to token ids and the positions to read, folded into a prefix tree."""
