"""Linear and kernel regression under the shifted likelihood."""
