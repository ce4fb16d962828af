"""gpt-oss's harmony format. A reply is a series of messages, whose headers say what each one is."""
