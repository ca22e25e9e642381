"""Version 1 of the gRPC API. `make stubs` generates the Python files from the .proto files."""
