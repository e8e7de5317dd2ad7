//! A reader gives the meaning of its source, or refuses.
