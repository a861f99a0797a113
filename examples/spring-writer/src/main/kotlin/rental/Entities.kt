package rental

import jakarta.persistence.Column
import jakarta.persistence.Entity
import jakarta.persistence.GeneratedValue
import jakarta.persistence.GenerationType
import jakarta.persistence.Id
import jakarta.persistence.JoinColumn
import jakarta.persistence.ManyToOne
import jakarta.persistence.Version
import org.springframework.data.repository.CrudRepository

@Entity
class Member(@Id @Column(name = "member_id") val id: Long, val name: String, val studentId: String)

@Entity
class Item(
    @Id @Column(name = "item_id") val id: Long,
    val name: String,
    var stock: Int,
    // Keeps two rentals from both taking the last one.
    @Version var version: Long,
)

@Entity
class Rental(
    @ManyToOne @JoinColumn(name = "member_id") val member: Member,
    @ManyToOne @JoinColumn(name = "item_id") val item: Item,
    @Id @GeneratedValue(strategy = GenerationType.IDENTITY) @Column(name = "rental_id") var id: Long? = null,
)

interface Members : CrudRepository<Member, Long>

interface Items : CrudRepository<Item, Long>

interface Rentals : CrudRepository<Rental, Long>
