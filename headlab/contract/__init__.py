"""What a head is, and how one is named, found, adapted and checked."""
