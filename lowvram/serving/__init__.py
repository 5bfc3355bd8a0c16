"""The engine that runs many requests at once, and the HTTP server and the chat on top of it."""
