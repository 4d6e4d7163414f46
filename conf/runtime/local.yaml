# Every client runs in this process.
name: local
