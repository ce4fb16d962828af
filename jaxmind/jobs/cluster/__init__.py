"""One command over several processes: process 0 does its work, and the others lend devices."""
