"""What lets a host's own code run unedited: stand-ins for its compiled extensions, and the launcher."""
