//! What the whole process shares: forks, the float mode and the limit of memory.
