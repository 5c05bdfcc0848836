"""The Jasper speech model."""
