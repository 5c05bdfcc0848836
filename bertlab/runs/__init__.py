"""What a run keeps on disk, and how it is written safely and read without trust."""
