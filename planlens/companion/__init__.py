"""The Cognitive Companion: monitors that catch a looping agent, and what is done about it."""
