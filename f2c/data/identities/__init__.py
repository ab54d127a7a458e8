"""Who is who: whose image this is, and when two names are one person."""
