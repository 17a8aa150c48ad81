//! The text form of a datatype, such as `vector(1024, 1, 2, f64)`.
//!
//! Every constructor takes its types last. The parser keeps the open ones on the heap, so deep
//! nesting needs no more stack. Every word may also be spelled as in MPI.

use std::str::FromStr;

use crate::{Datatype, Distribution, Error, Order, Primitive, mpi_names};

/// Each constructor's name and parameters.
const CONSTRUCTORS: &[(&str, &str)] = &[
    ("contiguous", "count, type"),
    ("vector", "count, block length, stride, type"),
    ("hvector", "count, block length, stride in bytes, type"),
    ("indexed", "[block lengths], [displacements], type"),
    ("hindexed", "[block lengths], [displacements in bytes], type"),
    ("indexed_block", "block length, [displacements], type"),
    ("hindexed_block", "block length, [displacements in bytes], type"),
    ("struct", "[block lengths], [displacements in bytes], [types]"),
    ("subarray", "[sizes], [subsizes], [starts], c or fortran, type"),
    ("darray", "processes, rank, [sizes], [distributions], [grid], c or fortran, type"),
    ("resized", "lower bound, extent, type"),
    ("dup", "type"),
];

/// What MPI puts before our words. None is the start of a later one.
const PREFIXES: [&str; 5] =
    ["MPI_Type_create_", "MPI_Type_", "MPI_ORDER_", "MPI_DISTRIBUTE_", "MPI_"];

fn without_prefix(token: &str) -> &str {
    let has =
        |prefix: &&str| token.get(..prefix.len()).is_some_and(|it| it.eq_ignore_ascii_case(prefix));
    &token[PREFIXES.into_iter().find(has).map_or(0, str::len)..]
}

fn primitive(token: &str) -> Option<Primitive> {
    let ours = Primitive::ALL.iter().find(|it| it.name().eq_ignore_ascii_case(token));
    ours.copied().or_else(|| mpi_names::primitive(without_prefix(token)))
}

impl FromStr for Datatype {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut parser = Parser { text, rest: text, open: Vec::new() };
        let datatype = parser.datatype()?;
        match parser.peek() {
            "" => Ok(datatype),
            _ => Err(parser.expected("nothing more")),
        }
    }
}

struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
    /// The constructors whose closing bracket is still to come.
    open: Vec<Open>,
}

/// Calls a constructor, whose other arguments have been read, with its types.
type Build = Box<dyn FnOnce(&[Datatype]) -> Result<Datatype, Error>>;

struct Open {
    name: &'static str,
    parameters: &'static str,
    /// Those read so far. Only a struct has more or fewer than one in the end.
    types: Vec<Datatype>,
}

impl<'a> Parser<'a> {
    /// The next word, number or punctuation mark; empty at the end.
    fn peek(&mut self) -> &'a str {
        self.rest = self.rest.trim_start();
        let in_word = |c: char| c.is_alphanumeric() || c == '_' || c == '-';
        let word = self.rest.find(|c| !in_word(c)).unwrap_or(self.rest.len());
        &self.rest[..word.max(self.rest.chars().next().map_or(0, char::len_utf8))]
    }

    /// Takes the next token, if `read` makes sense of it.
    fn take<T>(&mut self, read: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let token = self.peek();
        read(token).inspect(|_| self.rest = &self.rest[token.len()..])
    }

    fn accept(&mut self, token: &str) -> bool {
        self.take(|next| without_prefix(next).eq_ignore_ascii_case(token).then_some(())).is_some()
    }

    fn expect(&mut self, token: &str) -> Result<(), Error> {
        if self.accept(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    fn expected(&mut self, wanted: &str) -> Error {
        let mut problem = match self.peek() {
            "" => format!("expected {wanted}, but the text ends"),
            token => format!("expected {wanted}, but found `{token}`"),
        };
        if let Some(Open { name, parameters, .. }) = self.open.last() {
            problem += &format!("; the form is {name}({parameters})");
        }
        let column = self.text[..self.text.len() - self.rest.len()].chars().count() + 1;
        Error::Syntax { column, problem }
    }

    fn number(&mut self) -> Result<i64, Error> {
        self.take(|token| token.parse().ok()).ok_or_else(|| self.expected("a 64-bit integer"))
    }

    fn list<T>(&mut self, item: fn(&mut Self) -> Result<T, Error>) -> Result<Vec<T>, Error> {
        self.expect("[")?;
        let mut items = Vec::new();
        while self.list_goes_on(items.len())? {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Takes what follows the first `items` of a list, and returns whether another item comes.
    fn list_goes_on(&mut self, items: usize) -> Result<bool, Error> {
        if self.accept("]") {
            Ok(false)
        } else if items == 0 || self.accept(",") {
            Ok(true)
        } else {
            Err(self.expected("`,` or `]`"))
        }
    }

    /// Passes `argument` on, after taking the comma that follows it.
    fn comma<T>(&mut self, argument: fn(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        let value = argument(self)?;
        self.expect(",").and(Ok(value))
    }

    fn scalar(&mut self) -> Result<i64, Error> {
        self.comma(Self::number)
    }

    fn numbers(&mut self) -> Result<Vec<i64>, Error> {
        self.comma(|parser| parser.list(Self::number))
    }

    fn order(&mut self) -> Result<Order, Error> {
        if self.accept("c") {
            Ok(Order::C)
        } else if self.accept("fortran") {
            Ok(Order::Fortran)
        } else {
            Err(self.expected("`c` or `fortran`"))
        }
    }

    fn distribution(&mut self) -> Result<Distribution, Error> {
        let with_len = if self.accept("none") {
            return Ok(Distribution::None);
        } else if self.accept("block") {
            Distribution::Block
        } else if self.accept("cyclic") {
            Distribution::Cyclic
        } else {
            return Err(self.expected("`none`, `block`, `block(N)`, `cyclic` or `cyclic(N)`"));
        };
        if !self.accept("(") {
            return Ok(with_len(None));
        }
        let len = self.number()?;
        self.expect(")").and(Ok(with_len(Some(len))))
    }

    fn datatype(&mut self) -> Result<Datatype, Error> {
        let mut builds: Vec<Build> = Vec::new();
        loop {
            let datatype = if !self.wants_type()?
                && let Some(build) = builds.pop()
            {
                self.close(build)?
            } else if let Some(primitive) = self.take(primitive) {
                Datatype::of(primitive)
            } else {
                builds.push(self.open()?);
                continue;
            };
            match self.open.last_mut() {
                Some(outer) => outer.types.push(datatype),
                None => return Ok(datatype),
            }
        }
    }

    /// Whether a type comes next, and not the end of the innermost constructor.
    fn wants_type(&mut self) -> Result<bool, Error> {
        match self.open.last() {
            Some(Open { name: "struct", types, .. }) => self.list_goes_on(types.len()),
            Some(Open { types, .. }) => Ok(types.is_empty()),
            None => Ok(true),
        }
    }

    /// Reads a constructor as far as its first type.
    fn open(&mut self) -> Result<Build, Error> {
        let Some(&(name, parameters)) = CONSTRUCTORS.iter().find(|(name, _)| self.accept(name))
        else {
            let names: Vec<_> = CONSTRUCTORS.iter().map(|(name, _)| *name).collect();
            let wanted = format!(
                "a primitive such as i32, f64 or MPI_DOUBLE, or one of {}",
                names.join(", ")
            );
            return Err(self.expected(&wanted));
        };
        if self.open.len() == Datatype::MAX_NESTING {
            return Err(Error::TooDeep);
        }
        self.open.push(Open { name, parameters, types: Vec::new() });
        self.expect("(")?;
        self.arguments(name)
    }

    /// Ends the innermost constructor.
    fn close(&mut self, build: Build) -> Result<Datatype, Error> {
        self.expect(")")?;
        build(&self.open.pop().expect("each build has its open constructor").types)
    }

    fn arguments(&mut self, name: &str) -> Result<Build, Error> {
        Ok(match name {
            "contiguous" => {
                let count = self.scalar()?;
                Box::new(move |types| Datatype::contiguous(count, &types[0]))
            }
            "vector" | "hvector" => {
                let vector = if name == "vector" { Datatype::vector } else { Datatype::hvector };
                let (count, len, stride) = (self.scalar()?, self.scalar()?, self.scalar()?);
                Box::new(move |types| vector(count, len, stride, &types[0]))
            }
            "indexed" | "hindexed" => {
                let indexed =
                    if name == "indexed" { Datatype::indexed } else { Datatype::hindexed };
                let (lens, displacements) = (self.numbers()?, self.numbers()?);
                Box::new(move |types| indexed(&lens, &displacements, &types[0]))
            }
            "indexed_block" | "hindexed_block" => {
                let indexed = match name {
                    "indexed_block" => Datatype::indexed_block,
                    _ => Datatype::hindexed_block,
                };
                let (len, displacements) = (self.scalar()?, self.numbers()?);
                Box::new(move |types| indexed(len, &displacements, &types[0]))
            }
            "struct" => {
                let (lens, displacements) = (self.numbers()?, self.numbers()?);
                self.expect("[")?;
                Box::new(move |types| Datatype::structure(&lens, &displacements, types))
            }
            "subarray" => {
                let (sizes, subsizes, starts) = (self.numbers()?, self.numbers()?, self.numbers()?);
                let order = self.comma(Self::order)?;
                Box::new(move |types| {
                    Datatype::subarray(&sizes, &subsizes, &starts, order, &types[0])
                })
            }
            "darray" => {
                let (processes, rank, sizes) = (self.scalar()?, self.scalar()?, self.numbers()?);
                let how = self.comma(|parser| parser.list(Self::distribution))?;
                let (grid, order) = (self.numbers()?, self.comma(Self::order)?);
                Box::new(move |types| {
                    Datatype::darray(processes, rank, &sizes, &how, &grid, order, &types[0])
                })
            }
            "resized" => {
                let (lower_bound, extent) = (self.scalar()?, self.scalar()?);
                Box::new(move |types| Datatype::resized(lower_bound, extent, &types[0]))
            }
            "dup" => Box::new(|types| Ok(types[0].dup())),
            _ => unreachable!("{name} is listed as a constructor"),
        })
    }
}
