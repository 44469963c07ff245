"""The Ray Serve application and the embedded Ray that runs it."""
