//! Nothing that a user has stored is lost or mixed up.
