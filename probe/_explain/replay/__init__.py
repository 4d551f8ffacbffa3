"""Running a traced step on copies of its variables, and measuring what comes out."""
