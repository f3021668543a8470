"""Food recognition that learns a new class from a few images while it keeps serving.

Programs call the daemon through `plateful.client.Client`.
"""

__version__ = "0.1.0"
