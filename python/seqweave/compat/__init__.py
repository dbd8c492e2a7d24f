"""Stand-ins for the classes of other libraries."""
