"""The parts of a load. The file _request.py explains how they work together."""
